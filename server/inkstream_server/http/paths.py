"""A request's path as the routes declare it, without the prefix of a proxy or of Ray.

This is the router's own rule, so a check on a path can never disagree with the routing.
"""

from starlette._utils import get_route_path as route_path

__all__ = ["route_path"]
