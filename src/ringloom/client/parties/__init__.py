"""Several parties hold the secret together: each has a share, and only all of them can decrypt."""
