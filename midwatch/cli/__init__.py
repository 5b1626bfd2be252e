"""The command line. It starts without loading Temporal, Docker or SQLAlchemy."""
