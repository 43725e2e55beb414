"""The one loop that moves values from arrays to sinks, and the choice of its boxes."""
