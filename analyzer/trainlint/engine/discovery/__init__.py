"""Which files a check covers, and which runs they hold."""
