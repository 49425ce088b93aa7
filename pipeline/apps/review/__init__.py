"""The review app and the offline report, which share one page and one `ReviewService`."""
