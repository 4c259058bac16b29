"""Tables as people save them: from bytes to rows, and from rows to paths of class names."""
