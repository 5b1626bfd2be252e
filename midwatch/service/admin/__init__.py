"""Setting up, checking, backing up and recovering an installation."""
