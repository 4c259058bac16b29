"""Each stage's parts, the most valuable first.

A new kernel joins by its tests with the `gpu` marker and its cases in a benchmark. Anything else joins as one
more `Part` here.
"""

from dataclasses import dataclass
from pathlib import Path

from gpu_checks.parts import Part

BENCHMARKS = Path(__file__).resolve().parents[1]
TESTS = BENCHMARKS.parent / "tests"
# Well below what any recipe reaches, and far above what broken gradients do.
_LEAST_ACCURACY = 0.85
# It raises if the kernels cannot run on the device.
_ROUTING_PATH = "import sys, hcapsnet_ext; print(hcapsnet_ext.routing_path(sys.argv[1], 'native'))"
_TINY_TRAINING = "--train-limit 16 --test-limit 10 --set batch_size=4 --set width=0.03 --set decoder_units=8"


@dataclass(frozen=True)
class Setting:
    rehearsal: bool = False  # the same commands on the CPU, at a tiny size
    data_dir: Path | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def flags(self, real: str, tiny: str) -> list[str]:
        return ["--device", self.device, *(tiny if self.rehearsal else real).split()]

    def training_flags(self, real: str, tiny: str) -> list[str]:
        data = ["--data-dir", str(self.data_dir)] if self.data_dir else []
        return ["fashion-mnist", *data, *self.flags(real, f"{tiny} {_TINY_TRAINING}")]


def _test_file(name: str) -> str:
    return str(next(TESTS.rglob(name), TESTS / name))


def correct(setting: Setting) -> list[Part]:
    def pytest(name: str, share: float, *selection: str) -> Part:
        common = "-q --tb=short -rfEs -p no:cacheprovider --continue-on-collection-errors"
        return Part(name, ["-m", "pytest", *common.split(), "-m", "gpu", *selection], share)

    capture, sanitizers, scale = map(
        _test_file, ["test_cold_capture.py", "test_sanitizers.py", "test_scale.py"]
    )
    others = [str(TESTS), *(f"--ignore={file}" for file in (capture, sanitizers, scale))]
    if setting.rehearsal:
        others = [_test_file("test_margin_loss.py"), "-m", "not gpu", "-n0"]
    return [
        Part("machine", ["-m", "torch.utils.collect_env"], 0.1, optional=True),
        Part("routing path", ["-c", _ROUTING_PATH, setting.device], 0.1),
        Part("doctor", ["-m", "hcapsnet", "doctor"], 0.15),
        pytest("GPU tests", 0.55, *others),
        pytest("first call in a capture", 0.2, capture, "-n0"),
        pytest("compute-sanitizer", 0.35, sanitizers, "-n0" if setting.rehearsal else "-n3"),
        # One at a time, since each may fill the GPU.
        pytest("GPU tests at scale", 1, scale, "-n0"),
    ]


def speed(setting: Setting) -> list[Part]:
    def benchmark(script: str, name: str, flags: str, share: float, optional: bool = True) -> Part:
        # Of a repeated flag, the last counts.
        tiny = f"{flags} --shapes tiny --precisions float32 --contenders hcapsnet einsum --budget 0.001"
        arguments = [str(BENCHMARKS / f"{script}.py"), "--out", ".", *setting.flags(flags, tiny)]
        return Part(name, arguments, share, optional)

    # Compiling takes most of the time, so it is spent on training and the fastest baselines.
    compiled = "--passes forward+backward --contenders hcapsnet einsum compiled-einsum compiled-factored"
    eager = "--profile --contenders hcapsnet einsum"
    parts = [
        benchmark("routing", "sabour", "--shapes sabour --precisions float32 --profile", 0.4, optional=False),
        benchmark(
            "routing",
            "every shape, eager",
            f"--shapes plain options awkward --precisions float32 {eager}",
            0.3,
        ),
        benchmark("em", "EM routing, eager", "--baselines einsum outputs-last moments", 0.2),
        benchmark(
            "routing",
            "sabour, tf32 and bf16",
            f"--shapes sabour --precisions tf32 bf16 --profile {compiled}",
            0.3,
        ),
        Part(
            "every plan",
            [str(BENCHMARKS / "plans.py"), "--device", setting.device],
            0.3,
            optional=True,
        ),
        benchmark("blocks", "building blocks", "", 0.3),
        benchmark("special_cases", "special cases", "--budget 0.03", 0.2),
        benchmark("em", "EM routing, compiled", "", 0.5),
        benchmark("batches", "batch sizes", "--budget 0.01", 0.3),
        benchmark(
            "routing", "every shape, compiled", f"--shapes plain options --precisions float32 {compiled}", 1
        ),
        benchmark(
            "routing",
            "every shape, tf32 and bf16",
            f"--shapes plain options --precisions tf32 bf16 {compiled}",
            1,
        ),
    ]
    return parts[:1] if setting.rehearsal else parts


def train(setting: Setting) -> list[Part]:
    def recipe(name: str, share: float, optional: bool = True) -> Part:
        command = f"-m hcapsnet train --recipe {name} --backend native --out run".split()
        return Part(
            f"recipe {name}",
            [*command, *setting.training_flags("", "--epochs 1")],
            share,
            optional,
            0 if setting.rehearsal else _LEAST_ACCURACY,
        )

    def step_time(name: str, rows: str, share: float, optional: bool = True) -> Part:
        command = [str(BENCHMARKS / "training.py"), "--only", "step"]
        rows = "3" if setting.rehearsal else rows
        flags = [*setting.training_flags("", "--steps 1"), "--rows", *rows.split()]
        return Part(name, [*command, *flags], share, optional)

    parts = [
        recipe("quick", 0.25, optional=False),
        # The numbers are rows of training.py. Its speed-ups are over the first.
        step_time("step time", "1 3 2", 0.35, optional=False),
        recipe("fast", 1),
        step_time("step time, compiled or overlapped", "3 6 5 4", 0.4),
        recipe("paper", 1),
    ]
    return parts[:2] if setting.rehearsal else parts


STAGES = {"correct": correct, "speed": speed, "train": train}
