"""An HTTP server for a loaded model. It needs the extra `serve`."""
