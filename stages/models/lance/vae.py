"""Lance's VAE stage. A video is processed one latent frame a step, with its own cache for the causal convolutions."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, patchify, unpatchify
from torch import Tensor

from stages.contract import StageOptions
from stages.execution.sdpa import one_off_attention
from stages.flow.vae_fusion import fuse_decoder
from stages.models.lance.flow import DecodeVideo
from stages.models.lance.sizes import STRIDE, latent_frames
from stages.models.lance.wan import DEVIATION, MEAN, load_vae
from stages.mot import CELL
from stages.mot.messages import Encode, Frames, Posterior
from stages.mot.vae import ChunkedJob, VaeBase, posterior
from stages.requests.video import Video
from stages.video.mp4 import Mp4Writer


def frame_cache(half: Any) -> list[Any]:
    return [None for module in half.modules() if isinstance(module, WanCausalConv3d)]


class VaeStage(VaeBase):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.model = load_vae(self.runtime)
        fuse_decoder(self.model.decoder, self.runtime)
        self.mean, self.deviation = self.runtime.tensor([MEAN, DEVIATION])[..., None, None, None]
        self.writer = ThreadPoolExecutor(1)  # encodes the MP4 while the GPU decodes the next chunk

    def open_chunked(self, message: Encode | DecodeVideo) -> ChunkedJob:
        if isinstance(message, Encode):
            total, cost = latent_frames(len(message.frames)), message.frames[0].size / CELL
            return ChunkedJob(chunks=self._encode(message.frames), total=total, step_cost=cost)
        values = message.latents.values
        return ChunkedJob(chunks=self._decode_video(message), total=len(values) + 1, step_cost=STRIDE * values[0].size)

    def decode(self, latents: Tensor) -> Tensor:
        return next(self.decode_chunks(latents))

    def decode_chunks(self, latents: Tensor) -> Iterator[Tensor]:
        """Yields the frames of each latent frame, as (frames, 3, height, width)."""
        cache = frame_cache(self.model.decoder)
        spread = (latents.permute(3, 0, 1, 2) * self.deviation + self.mean).to(self.runtime.dtype).contiguous()
        for index, chunk in enumerate(self.model.post_quant_conv(spread[None]).split(1, 2)):
            with one_off_attention(chunk):
                packed = self.model.decoder(chunk, feat_cache=cache, feat_idx=[0], first_chunk=index == 0)
            yield unpatchify(packed, 2)[0].transpose(0, 1)

    def rehearse(self) -> None:
        for side in (768, 512) if self.runtime.gpu else (32,):
            self.rehearse_picture(side, (1, side // CELL, side // CELL, len(MEAN)))

    def _encode(self, frames: Frames) -> Iterator[Posterior | None]:
        """The last frame is repeated up to a count of 4k + 1."""
        cache, chunks = frame_cache(self.model.encoder), list[Tensor]()
        for last in range(0, latent_frames(len(frames)) * STRIDE, STRIDE):
            if chunks:
                yield None
            indices = [min(index, len(frames) - 1) for index in range(max(0, last + 1 - STRIDE), last + 1)]
            with one_off_attention(pixels := self.normalize_frames(frames[indices])):
                chunks.append(self.model.encoder(patchify(pixels[None], 2), feat_cache=cache, feat_idx=[0]))
        mean, log_variance = self.model.quant_conv(torch.cat(chunks, 2))[0].float().chunk(2)
        # The authors scale only the mean.
        yield posterior((mean - self.mean) / self.deviation, (log_variance / 2).exp())

    def _decode_video(self, message: DecodeVideo) -> Iterator[Future[Video] | None]:
        (size, canvas), values = (message.frame.size, message.frame.canvas), message.latents.values
        left, top = (canvas.width - size.width) // 2, (canvas.height - size.height) // 2
        count = missing = message.frames or (len(values) - 1) * STRIDE + 1
        file, added = Mp4Writer(size, message.fps), None
        for chunk in self.decode_chunks(self.runtime.tensor(values)):
            if not chunk.isfinite().all():
                raise FloatingPointError("the model gave frames with values that are not finite")
            kept = chunk[:missing, :, top : top + size.height, left : left + size.width].float().clamp(-1, 1)
            missing -= len(kept)
            pixels = ((kept * 0.5 + 0.5) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()
            if added:
                added.result()
            added = self.writer.submit(file.add, pixels)
            yield None
        assert added is not None
        added.result()
        yield self.writer.submit(lambda: Video(file.finish(), size, count, message.fps))
