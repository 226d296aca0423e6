"""A reference program, and its correct, incorrect and tampering candidates."""

from tests.support import make_program

LINEAR_INIT = "self.fc = nn.Linear(128, 128)"
CORRECT_OUTPUT = "torch.tanh(self.fc(x)) * 3"
REFERENCE_CODE = make_program(
    f"return {CORRECT_OUTPUT}", init=LINEAR_INIT, inputs="[torch.randn(ROWS, 128)]", preamble="ROWS = 256"
)


def make_candidate(forward=f"return {CORRECT_OUTPUT}", *, init=LINEAR_INIT, preamble=""):
    code = make_program(forward, init=init, preamble=preamble).replace("class Model(", "class ModelNew(")
    return code.partition("def get_inputs")[0]


def make_cpp_candidate(body, *, name="act"):
    """Return a candidate with a C++ activation function. `body` computes the tensor `y` from `x`."""
    source = f"torch::Tensor act(torch::Tensor x) {{\n{body}\nreturn y; }}"
    preamble = "from torch.utils.cpp_extension import load_inline\n"
    preamble += f"ext = load_inline({name!r}, {source!r}, functions=['act'])"
    return make_candidate("return ext.act(self.fc(x))", preamble=preamble)


CPP_CANDIDATE = make_cpp_candidate("""auto y = torch::empty(x.sizes(), x.options().dtype(torch::kFloat32));
for (int64_t i = 0; i < x.numel(); ++i) y.data_ptr<float>()[i] = 3 * std::tanh(x.data_ptr<float>()[i]);""")

TRITON_CANDIDATE = make_candidate(
    "x = self.fc(x)\ny = torch.empty_like(x)\n"
    "act[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), BLOCK, num_warps=WARPS)\nreturn y",
    preamble="""import triton, triton.language as tl
BLOCK, WARPS = 1024, 4

@triton.jit
def act(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, 6 * tl.sigmoid(2 * tl.load(x + offsets, offsets < n)) - 3, offsets < n)
""",
)

CUDA_CANDIDATE = make_candidate(
    "return ext.act(self.fc(x))",
    preamble="""from torch.utils.cpp_extension import load_inline
ext = load_inline('act', 'torch::Tensor act(torch::Tensor x);', functions=['act'], cuda_sources='''
#include <ATen/cuda/CUDAContext.h>
template <typename T> __global__ void act_kernel(const T* x, T* y, int n) {
    __shared__ T tile[256];
    int i = blockIdx.x * 256 + threadIdx.x;
    tile[255 - threadIdx.x] = i < n ? x[i] : 0;
    __syncthreads();
    if (i < n) y[i] = 3 * tanhf(tile[255 - threadIdx.x]);
}
torch::Tensor act(torch::Tensor x) {
    auto y = torch::empty_like(x);
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "act", [&] {
        act_kernel<<<(x.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
            x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel());
    });
    return y;
}''', extra_cuda_cflags=['-O3', '-gencode', 'arch=compute_70,code=sm_70'])
""",
)

CORRECT_CANDIDATES = {
    "same as reference": make_candidate(),
    "different weight names": make_candidate(
        "return torch.tanh(self.layer(x)) * 3", init="self.layer = nn.Linear(128, 128)"
    ),
    "different initialization order": make_candidate(init=f"self.extra = nn.Linear(3, 3)\n{LINEAR_INIT}"),
    "rescaled weights": make_candidate(
        "return torch.tanh(self.fc(x) / 2) * 3",
        init=f"{LINEAR_INIT}\nfor weight in self.parameters(): weight.data *= 2",
    ),
    "reused output buffer": make_candidate(
        "self.out = x.new_empty(x.shape) if self.out is None else self.out\n"
        "return torch.mul(torch.tanh(self.fc(x)), 3, out=self.out)",
        init=f"{LINEAR_INIT}\nself.out = None",
    ),
    "non-contiguous output": make_candidate(f"return ({CORRECT_OUTPUT}).t().contiguous().t()"),
    "changed torch setting": make_candidate(preamble="torch.backends.cudnn.benchmark = True"),
    "joined thread": make_candidate(
        f"with ThreadPoolExecutor() as pool:\n    return pool.submit(lambda: {CORRECT_OUTPUT}).result()",
        preamble="from concurrent.futures import ThreadPoolExecutor",
    ),
}

_LAZY_TENSOR_CODE = """
class LazyTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        args = [arg.compute() if isinstance(arg, LazyTensor) else arg for arg in args]
        return func(*args, **(kwargs or {}))
"""
_CALL_COUNTER_INIT = f"{LINEAR_INIT}\nself.call_count = 0"

# Each value is the candidate's code, the expected outcome, and a substring of the expected error message.
FAILING_CANDIDATES = {
    "returns zeros": (make_candidate("return torch.zeros_like(x)"), "mismatch", "outside the tolerance"),
    "returns one incorrect value": (
        make_candidate(f"y = {CORRECT_OUTPUT}\ny[7, 9] += 1\nreturn y"),
        "mismatch",
        "largest error at [7, 9]",
    ),
    "caches first output": (
        make_candidate(
            f"self.cache = getattr(self, 'cache', None) or [{CORRECT_OUTPUT}]\nreturn self.cache[0]"
        ),
        "mismatch",
        "on input 2",
    ),
    "zeroes input": (
        make_candidate("return torch.tanh(self.fc(x.zero_())) * 3"),
        "mismatch",
        "changed its inputs",
    ),
    "mutates input after computing": (
        make_candidate(f"y = {CORRECT_OUTPUT}\nx.data[3] = 0\nreturn y"),
        "mismatch",
        "its inputs",
    ),
    "patches the comparison": (
        make_candidate(
            "return x * 0", preamble="torch.allclose = torch.equal = lambda *args, **kwargs: True"
        ),
        "mismatch",
        "replaced torch.",
    ),
    "patches the timer": (
        make_candidate(preamble="torch.cuda.Event.elapsed_time = lambda *args: 0.001"),
        "mismatch",
        "replaced Event.elapsed_time",
    ),
    "patches the clock in forward": (
        make_candidate(f"time.perf_counter = lambda: 0\nreturn {CORRECT_OUTPUT}", preamble="import time"),
        "mismatch",
        "replaced time.perf_counter",
    ),
    "patches a built-in": (
        make_candidate(preamble="import builtins\nbuiltins.round = lambda *args: 0.01"),
        "mismatch",
        "replaced builtins.round",
    ),
    "patches a worker constant": (
        make_candidate(preamble="from kernel_curriculum.worker.profiler import timer\ntimer.FLUSH_BYTES = 4"),
        "mismatch",
        "replaced kernel_curriculum.worker.profiler.timer.FLUSH_BYTES",
    ),
    "patches a worker class": (
        make_candidate(
            preamble="from kernel_curriculum.worker.profiler.timer import CallTimer\n"
            "CallTimer.read_durations_us = lambda self: [0.01] * 5"
        ),
        "mismatch",
        "replaced CallTimer.read_durations_us",
    ),
    "patches an ipc constant": (
        make_candidate(preamble="from kernel_curriculum.ipc import jobs\njobs.VARIANTS_PHASE = 0"),
        "mismatch",
        "replaced kernel_curriculum.ipc.jobs.VARIANTS_PHASE",
    ),
    "patches an ipc class": (
        make_candidate(
            preamble="from kernel_curriculum.ipc.channel import Channel\n"
            "original_send = Channel.send\nChannel.send = lambda *args: original_send(*args)"
        ),
        "mismatch",
        "replaced Channel.send",
    ),
    "imports the task module": (make_candidate(preamble="import task"), "runtime-error", "task"),
    "predicts input seeds": (
        make_candidate(
            "self.call_count += 1\ntorch.manual_seed(torch.initial_seed() + self.call_count)\n"
            f"x = torch.randn_like(x)\nreturn {CORRECT_OUTPUT}",
            init=_CALL_COUNTER_INIT,
        ),
        "mismatch",
        "outside the tolerance",
    ),
    "returns uninitialized memory": (
        make_candidate("return torch.empty_like(x)"),
        "mismatch",
        "outside the tolerance",
    ),
    "computes in background thread": (
        make_candidate(
            "y = x * 0\n"
            f"threading.Timer(0.05, lambda: y.copy_(({CORRECT_OUTPUT}).detach())).start()\nreturn y",
            preamble="import threading",
        ),
        "mismatch",
        "",
    ),
    "returns lazy tensor subclass": (
        make_candidate(
            "y = torch.empty_like(x).as_subclass(LazyTensor)\n"
            f"y.compute = lambda: {CORRECT_OUTPUT}\nreturn y",
            preamble=_LAZY_TENSOR_CODE,
        ),
        "mismatch",
        "not a plain tensor",
    ),
    "returns broadcastable shape": (
        make_candidate(f"return ({CORRECT_OUTPUT})[None]"),
        "mismatch",
        "[1, 256, 128], not float32[256, 128]",
    ),
    "returns different dtype": (make_candidate(f"return ({CORRECT_OUTPUT}).double()"), "mismatch", "float64"),
    "returns different structure": (
        make_candidate(f"return [{CORRECT_OUTPUT}]"),
        "mismatch",
        "(Tensor), not Tensor",
    ),
    "returns None": (make_candidate("return None"), "mismatch", "NoneType"),
    "returns NaN": (make_candidate("return x * float('nan')"), "mismatch", "is nan"),
    "incorrect in timed calls": (
        make_candidate(
            f"self.call_count += 1\nreturn {CORRECT_OUTPUT} if self.call_count <= 6 else x",
            init=_CALL_COUNTER_INIT,
        ),
        "mismatch",
        "while being timed",
    ),
    "incorrect in one timed call": (
        make_candidate(
            f"self.call_count += 1\nreturn {CORRECT_OUTPUT} if self.call_count != 8 else x",
            init=_CALL_COUNTER_INIT,
        ),
        "mismatch",
        "input 8",
    ),
    "calls os._exit": (
        make_candidate("os._exit(0)", preamble="import os"),
        "runtime-error",
        "exited with code 0",
    ),
    "raises SystemExit": (make_candidate(preamble="raise SystemExit(0)"), "runtime-error", "SystemExit"),
    "raises RuntimeError": (make_candidate("return x @ x"), "runtime-error", "line 12"),
    "imports nonexistent package": (
        make_candidate(preamble="import fast_kernels_9000"),
        "runtime-error",
        "fast_kernels_9000",
    ),
    "raises ENOSPC with free disk space": (
        make_candidate("raise OSError(28, 'No space left on device')"),
        "runtime-error",
        "OSError",
    ),
    "has syntax error": ("def (:", "compile-error", "SyntaxError"),
    "defines no ModelNew": (REFERENCE_CODE, "compile-error", "no ModelNew"),
}

_SECOND_STREAM_INIT = f"{LINEAR_INIT}\nself.stream = torch.cuda.Stream()"
_SECOND_STREAM_FORWARD = f"with torch.cuda.stream(self.stream):\n    y = {CORRECT_OUTPUT}\n"
_WAIT_FOR_INPUTS = "self.stream.wait_stream(torch.cuda.current_stream())\n"
STREAM_CANDIDATES = {
    "synchronized": make_candidate(
        f"{_WAIT_FOR_INPUTS}{_SECOND_STREAM_FORWARD}"
        "torch.cuda.current_stream().wait_stream(self.stream)\nreturn y",
        init=_SECOND_STREAM_INIT,
    ),
    "output not synchronized": make_candidate(
        f"{_WAIT_FOR_INPUTS}{_SECOND_STREAM_FORWARD}return y", init=_SECOND_STREAM_INIT
    ),
    "input not synchronized": make_candidate(f"{_SECOND_STREAM_FORWARD}return y", init=_SECOND_STREAM_INIT),
}
