"""The client of `ringloom serve`, and the messages that the two exchange."""
