"""Times an ONNX encoder in OpenVINO: `python openvino_encoder.py FILE float32|int8`.

It runs in OpenVINO's own environment, and answers each line of token ids with a line of seconds and vectors.
It neither tokenizes nor speaks HTTP, so it is a bound on what a server built on OpenVINO could do.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino

BATCH_SIZE = 16


def batches(texts: list[list[int]]) -> list[list[Any]]:
    """Return padded ids and masks. The texts come sorted by length."""
    groups = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
    return [
        [np.array([row + [0] * (len(group[-1]) - len(row)) for row in rows]) for rows in (group, ones)]
        for group in groups
        for ones in [[[1] * len(ids) for ids in group]]
    ]


def quantized(file: Path, texts: list[list[int]]) -> Path:
    """Return the model in NNCF's int8, calibrated on the texts. It is made once and kept."""
    if not (path := file.with_suffix(".int8.xml")).exists():
        import nncf

        model, samples = openvino.Core().read_model(file), nncf.Dataset(batches(texts))
        openvino.save_model(nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER), path, False)
    return path


def run(queue: Any, inputs: list[list[Any]]) -> tuple[float, list[list[float]]]:
    outputs: dict[int, Any] = {}
    queue.set_callback(
        lambda request, index: outputs.update({index: request.get_output_tensor().data.copy()})
    )
    began = time.perf_counter()
    for index, batch in enumerate(inputs):
        queue.start_async(batch, index)
    queue.wait_all()
    return time.perf_counter() - began, np.concatenate([outputs[i] for i in sorted(outputs)]).tolist()


def main(file: str, precision: str) -> None:
    replies, sys.stdout, queues = sys.stdout, sys.stderr, list[Any]()  # NNCF prints its progress
    for line in sys.stdin:
        texts = json.loads(line)
        if not queues:
            path = quantized(Path(file), texts) if precision == "int8" else file
            # Without this, "float32" is bfloat16 on a CPU that has that.
            exact = {"INFERENCE_PRECISION_HINT": "f32"} if precision == "float32" else {}
            for hint in ("LATENCY", "THROUGHPUT"):
                model = openvino.Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": hint} | exact)
                queues.append(openvino.AsyncInferQueue(model))
        print(json.dumps(min(run(queue, batches(texts)) for queue in queues)), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
