"""What is kept on disk: run folders, the ledger of ntklab's own files, and resuming a run."""
