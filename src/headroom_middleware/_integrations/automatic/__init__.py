"""Add the middleware to every FastAPI, Starlette, Flask and Django application that is made from now on.

It goes innermost. An explicit middleware is then outside it, and has marked the request by the time it arrives.
"""

EQUIPPED = "_has_automatic_headroom_middleware"  # an attribute of the application
