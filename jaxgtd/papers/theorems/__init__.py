"""The two papers' bounds, with constants computed from a sweep's cells. Start at `bounds`."""
