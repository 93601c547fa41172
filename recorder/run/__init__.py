"""One recording: choose its sizes and data, train the model, and write the golden."""
