"""torch.profiler's Chrome traces, read as recordings: stream, timeline, calls, steps, reader."""
