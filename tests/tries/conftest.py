from tests.support.served import owner, url

__all__ = ["owner", "url"]
