"""Takes KServe's own flags, such as --http_port."""

import kserve
import numpy as np
import uvicorn
from kserve.utils.utils import get_predict_input, get_predict_response


class OnLoopback(uvicorn.Config):
    """KServe has no option for the address."""

    def __init__(self, app, **options):
        super().__init__(app, **options | {"host": "127.0.0.1"})


class Sum(kserve.Model):
    def predict(self, payload, headers=None):
        return get_predict_response(payload, np.asarray(get_predict_input(payload)).sum(axis=1), self.name)


if __name__ == "__main__":
    uvicorn.Config = OnLoopback
    model = Sum("sum")
    model.ready = True
    kserve.ModelServer(enable_grpc=False).start([model])
