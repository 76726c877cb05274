"""Saves a model into the folder `model`."""

import mlflow.pyfunc


class Risk(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return (model_input["age"] / 100).to_frame("risk")


mlflow.pyfunc.save_model("model", python_model=Risk(), pip_requirements=["mlflow"])
