"""Tests run in several processes, so each takes one thread unless it asks for more."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
