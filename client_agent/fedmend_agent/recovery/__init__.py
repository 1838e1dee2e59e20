"""Backups of the site's directory, their detection once restored, and the way back from a loss."""
