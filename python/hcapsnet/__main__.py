from hcapsnet.cli import main

raise SystemExit(main())
