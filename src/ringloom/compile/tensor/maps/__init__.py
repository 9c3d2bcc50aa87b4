"""Public linear maps, in a form that keeps their structure."""
