"""One module for each level of the IR. The catalog finds every module here, and the types in its `ATTRIBUTES`."""
