"""A model server that knows nothing of inferlog, for the proxy to stand in front of."""

import argparse

from aiohttp import web


async def predict(request: web.Request) -> web.Response:
    rows = (await request.json())["instances"]
    return web.json_response({"predictions": [sum(row) for row in rows]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    app = web.Application()
    app.router.add_post("/v1/models/{name}:predict", predict)
    web.run_app(app, host="127.0.0.1", port=parser.parse_args().port, print=None)
