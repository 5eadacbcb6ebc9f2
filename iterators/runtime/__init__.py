"""What running stages are made of: streams and their marks, transforms, pacing, cancellation and stats."""
