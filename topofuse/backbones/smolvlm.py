"""SmolVLM, which transformers calls Idefics3, and SmolVLM2."""

import math
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from transformers.models.smolvlm import processing_smolvlm

from topofuse.backbones.base import AS_BYTES, Backbone, FrameList, Layout
from topofuse.media.pixels import normalised


class SmolVlm(Backbone):
    """With tiling off, every image is stretched to one square, and pixel shuffle keeps it row-major."""

    decoder_path = "model.text_model"
    tower_paths = ("model.vision_model", "model.connector")
    blocks_path = "model.vision_model.encoder.layers"
    takes_video = False
    tiles = True

    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        side = math.isqrt(self.processor.image_seq_len)
        return Layout(frames, (side, side), video)

    @property
    def _whole_image_tag(self) -> str:
        return self.processor.global_image_tag

    def expand(self, prompt: str, layout: Layout) -> str:
        p = self.processor
        image = p.fake_image_token + self._whole_image_tag + p.image_token * layout.cells + p.fake_image_token
        return prompt.replace(p.image_token, image)

    def pixel_bytes(self, frames: FrameList, layout: Layout) -> Tensor:
        if layout.video:
            inputs = self.processor.video_processor([list(frames)], do_sample_frames=False, do_pad=False, **AS_BYTES)
        else:
            inputs = self.processor.image_processor([list(frames)], do_image_splitting=False, do_pad=False, **AS_BYTES)
        return inputs["pixel_values"][0]  # (S, 3, H, W)

    def set_up_stock(self, processor: Any) -> None:
        processor.image_processor.do_image_splitting = False

    def encode(self, model: Any, frames: FrameList, layout: Layout) -> Tensor:
        processor = self.processor.video_processor if layout.video else self.processor.image_processor
        pixels = normalised(self.pixels_on(model.device, frames, layout), processor)
        tower, connector = self.towers(model)
        # On a CPU, several frames' activations are so large that each one gets fresh pages from the system.
        at_once = 1 if model.device.type == "cpu" else len(pixels)
        return torch.cat([connector(tower(part).last_hidden_state) for part in pixels.to(model.dtype).split(at_once)])


class SmolVlm2(SmolVlm):
    """The same network. A video is a sentence about its length, and then each frame as an image behind its time."""

    takes_video = True
    reads_times = True

    @property
    def _whole_image_tag(self) -> str:
        return self.processor.global_image_token

    def chat_template(self, video: bool) -> str | None:
        # The checkpoints' own template drops videos, so the stock processor swaps in this one.
        return processing_smolvlm.DEFAULT_CHAT_TEMPLATE if video else super().chat_template(video)

    def expand(self, prompt: str, layout: Layout) -> str:
        if layout.video:
            seconds = [int(second) for second in layout.seconds]
            duration = timedelta(seconds=int(layout.duration or seconds[-1]))
            video = processing_smolvlm.DEFAULT_VIDEO_INTRO.format(
                frame_count=processing_smolvlm.num2words(layout.frames), video_duration=duration
            )
            for second in seconds:
                video += processing_smolvlm.FRAME_TIMESTAMP_MESSAGE.format(
                    timestamp=f"{second // 60:02}:{second % 60:02}"
                )
                video += self.processor.image_token
            prompt = prompt.replace(self.processor.video_token, video + processing_smolvlm.DEFAULT_MEDIA_OUTTRO)
        return super().expand(prompt, layout)
