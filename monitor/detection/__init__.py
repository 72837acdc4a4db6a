"""Sequential detection of a drop in a class's recall, and of its recovery. docs/detector.md gives the equations."""
