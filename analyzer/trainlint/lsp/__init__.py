"""The language server. `server` speaks the protocol; everything else runs on its one worker thread."""
