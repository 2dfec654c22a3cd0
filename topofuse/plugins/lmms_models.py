"""`lmms-eval --model topofuse --model_args pretrained=out/fused`. docs/tools.md lists the arguments."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lmms_eval.api.instance import GenerationResult
from lmms_eval.api.model import lmms

from topofuse.benchmarks import BENCHMARKS
from topofuse.cache.store import TensorCache
from topofuse.common.code import run_file
from topofuse.common.devices import pick_device, pick_dtype
from topofuse.common.errors import UserError, explain, warn
from topofuse.common.json_files import Json
from topofuse.media.images import is_still
from topofuse.model import checkpoint
from topofuse.model.api import DEFAULT_FRAMES, warn_of_control
from topofuse.plugins.chats import Answerer, Request

BLANK_LINE = "\n\n"  # the `until` of a task that sets none, which lmms-eval's own models do not stop at either
warn_once = cache(warn)


@contextmanager
def _ending_on_mistakes() -> Iterator[None]:
    """lmms-eval would catch the error, and exit with 0."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {explain(error)}")


def _with_options(request: Request, options: Json) -> Request:
    if options.get("do_sample") or (options.get("num_beams") or 1) > 1:
        warn_once("the task asks for sampling or beams, and topofuse decodes greedily")
    until = options.get("until") or []
    stops = tuple(stop for stop in ([until] if isinstance(until, str) else until) if stop != BLANK_LINE)
    return replace(request, max_new_tokens=int(options.get("max_new_tokens") or request.max_new_tokens), until=stops)


def _name(instance: Any) -> str:
    return f"{instance.task_name} {instance.doc_id}"


def _messages(
    to_visual: Callable[[Json], Any] | None, doc: Json, question: str, answer: str | None = None
) -> list[Json]:
    """A simple task's request as a chat: its media, and then its text."""
    visuals = (to_visual(doc) if callable(to_visual) else None) or []
    parts: list[Json] = []
    for visual in visuals if isinstance(visuals, list | tuple) else [visuals]:
        is_video = isinstance(visual, str | Path) and not is_still(Path(visual))
        parts.append({"type": "video" if is_video else "image", "url": visual})
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
    return messages if answer is None else [*messages, {"role": "assistant", "content": answer}]


class SimpleModel(lmms):
    """For tasks that give a prompt and a list of images or videos."""

    @_ending_on_mistakes()
    def __init__(
        self,
        pretrained: str | None = None,
        protocol: str = "custom",
        frames: int | None = None,
        resize: str | None = None,
        clips_as: str | None = None,
        system_prompt: str | None = None,
        geometry_control: str | None = None,
        code: str | None = None,
        dtype: str = "auto",
        cache_dir: str | None = None,
        device: str = "auto",
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        max_num_frames: int | None = None,  # what lmms-eval's own models call `frames`
        **unknown: object,
    ) -> None:
        super().__init__()
        if pretrained is None or unknown:
            problem = f"{min(unknown)} is not one of them" if unknown else "pretrained is missing"
            names = "pretrained, protocol, frames, resize, clips_as, system_prompt, geometry_control, code, "
            names += "dtype and cache_dir"
            raise UserError(f"--model_args takes {names}; {problem}")
        files = [Path(code).expanduser()] if code else []
        for path in files:  # it may bring the benchmark whose protocol is asked for
            run_file(path)
        if protocol not in BENCHMARKS:
            raise UserError(f"protocol must be one of {', '.join(BENCHMARKS)}, not {protocol!r}")
        frames = frames or max_num_frames or BENCHMARKS[protocol].frames or DEFAULT_FRAMES
        if not isinstance(frames, int) or frames < 1:
            raise UserError(f"frames must be a whole number of at least 1, not {frames!r}")

        name = Path(str(pretrained)).expanduser().as_posix()
        flags = SimpleNamespace(
            model=name, resize=resize, clips_as=clips_as, geometry_control=geometry_control, code=files
        )
        spec = checkpoint.find_for(BENCHMARKS[protocol], flags, is_public=True)
        warn_of_control(spec)
        if system_prompt:
            spec.backbone.system = self._resolve_system_prompt(system_prompt)
        self.device = pick_device(device)
        features = TensorCache(Path(cache_dir).expanduser() if cache_dir else None)
        chosen = pick_dtype(checkpoint.settle_dtype(spec, dtype), self.device)
        model = checkpoint.load(spec, self.device, chosen, features)
        at_once = int(batch_size) if str(batch_size).isdigit() else max_batch_size or 8  # it may be "auto"
        self.answerer = Answerer(model, frames, max(at_once, 1))

    def _doc(self, index: int, task: str, split: str) -> Json:
        return self.task_dict[task][split][index]

    def _request(self, arguments: Sequence[Any]) -> Request:
        question, options, to_visual, *where = arguments
        return _with_options(Request(lambda: _messages(to_visual, self._doc(*where), question)), options)

    def _answered(self, question: str, answer: Any, to_visual: Any = None, *where: Any) -> list[Json]:
        doc = self._doc(*where) if where else {}
        return _messages(to_visual, doc, question, str(answer(doc) if callable(answer) else answer).strip())

    @_ending_on_mistakes()
    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return self.answerer.generate([replace(self._request(each.args), name=_name(each)) for each in requests])

    @_ending_on_mistakes()
    def loglikelihood(self, requests: Sequence[Any]) -> list[GenerationResult]:
        """In spite of the name, lmms-eval wants a loss: it picks the option with the least."""
        answered = [Request(partial(self._answered, *each.args), name=_name(each)) for each in requests]
        losses = self.answerer.losses(answered)
        return [GenerationResult(pair) for pair in losses]  # it would turn a bare pair into text, and then fail on it

    @_ending_on_mistakes()
    def generate_until_multi_round(self, requests: Sequence[Any]) -> list[str]:
        raise UserError("topofuse does not run tasks of the type generate_until_multi_round")

    def clean(self) -> None:
        del self.answerer  # frees the GPU for a judge model
        super().clean()


class ChatModel(SimpleModel):
    """For tasks that give whole messages. lmms-eval turns its other tasks into these, unless told --force_simple."""

    is_simple = False

    def _request(self, arguments: Sequence[Any]) -> Request:
        _, to_messages, options, *where = arguments
        return _with_options(Request(lambda: to_messages(self._doc(*where))), options)
