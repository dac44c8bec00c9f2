"""`RunRecorder` and its parts."""
