"""The job folder."""
