"""The sources and sinks that come with Tidemill. setup.cfg registers each by URL scheme."""
