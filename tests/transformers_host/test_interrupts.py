"""An interrupt or a fork, at any moment of `generate`, leaves the process and the model usable."""

import gc
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress

import pytest
import torch

from hotops import _graph, _interrupts, _tape
from hotops._transformers import graphs, workspaces
from tiny_models import assert_close, build, patched, prompts

RECORDING_CODE = {module.__file__ for module in (_graph, _interrupts, _tape, graphs)}

# Python reports an interrupt that strikes in a finaliser, and goes on.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def subject(device):
    """A generation to interrupt, and a check that all is as it was."""
    model, inputs = build("qwen3", device, num_hidden_layers=1), prompts([5, 3], device)
    options = dict(inputs, max_new_tokens=5)
    tokens, logits = model.generate(**options), model(**inputs).logits
    model, threads = patched(model), torch.get_num_threads()

    def check():
        gc.collect(1)  # frees the tapes of the frames that were interrupted
        assert gc.isenabled()
        assert torch.get_num_threads() == threads
        assert not torch.is_inference_mode_enabled()
        assert torch._C._len_torch_dispatch_stack() == 0
        if device == "cuda":
            assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert_close(model(**inputs).logits, logits)
        assert torch.equal(model.generate(**options), tokens)

    def generate():
        workspaces.release(model.model)  # so that it records
        model.generate(**options)

    check()
    return generate, check


def traced(run, at_line):
    """Runs `run`, and calls `at_line` before each line of the recording code."""

    def trace(frame, event, _):
        if frame.f_code.co_filename not in RECORDING_CODE:
            return None
        if event == "line":
            at_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(previous)


def test_interrupt_at_every_line_of_the_recording_code(subject):
    generate, check = subject
    lines = {}
    traced(generate, lines.setdefault)
    assert len(lines) > 30
    for target in lines:

        def interrupt(line, target=target):
            if line == target:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            traced(generate, interrupt)
        check()


def test_interrupts_at_random_moments(subject):
    generate, check = subject
    start = time.perf_counter()
    generate()
    duration, moments, struck = time.perf_counter() - start, random.Random(0), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while struck < 200:
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, duration))
                generate()
                signal.setitimer(signal.ITIMER_REAL, 0)
                duration *= 0.95  # that moment came too late
            except KeyboardInterrupt:
                struck += 1
            check()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_child_forked_while_another_thread_records_can_generate():
    model, options = patched(build("qwen3")), dict(prompts([5]), max_new_tokens=5)
    expected = model.generate(**options)
    is_recording, may_go_on = threading.Event(), threading.Event()

    def pause():
        is_recording.set()
        may_go_on.wait()

    thread = threading.Thread(target=_tape.TapeRecorder().run_and_record, args=[pause])
    thread.start()
    is_recording.wait()
    child = os.fork()
    if child == 0:
        with suppress(BaseException):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            os._exit(0 if torch.equal(model.generate(**options), expected) else 1)
        os._exit(2)
    may_go_on.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
