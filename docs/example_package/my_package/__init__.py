"""One example of each kind of yolo4 component."""
