"""Which API key owns which stored jobs and voices."""
