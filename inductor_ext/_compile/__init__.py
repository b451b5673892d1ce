"""The compile itself: stock's pipeline with our passes, our fusion rules and our part of the cache key."""
