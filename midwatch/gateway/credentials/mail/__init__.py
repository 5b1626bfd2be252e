"""Logs in to SMTP and IMAP for a job.

Until the login has succeeded, the gateway talks to each side itself: none of the job's commands
reaches the server, and nothing of the server's answer to the password reaches the job.
"""
