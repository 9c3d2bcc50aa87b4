"""One module for each dialect. The catalog finds every module here, and the types in its `ATTRIBUTES`."""
