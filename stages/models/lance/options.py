"""Lance's options, with the defaults of its authors' script. Imports no torch."""

from typing import Any, Literal

from pydantic import Field, field_validator

from stages.mot.options import MAX_STEPS, Guidance, Options

# Input images are resized to the area of a square with this side: one for the VAE, and one for the ViT.
RESOLUTIONS = {
    **{"image_256res": (256, 224), "image_512res": (512, 448), "image_768res": (768, 672)},
    **{"video_192p": (256, 224), "video_360p": (480, 476), "video_480p": (640, 616)},
}


class SourceOptions(Options):
    resolution: str | None = None
    # The reference code has no such options. It behaves as "crop" and "reference" do.
    resize_mode: Literal["fit", "crop"] = "fit"
    frame_sampling: Literal["uniform", "reference"] = "uniform"

    @field_validator("resolution")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        if name is not None and name not in RESOLUTIONS:
            raise ValueError(f"must be one of {', '.join(RESOLUTIONS)}")
        return name

    def sides(self, *, is_video: bool) -> tuple[int, int]:
        return RESOLUTIONS[self.resolution or ("video_480p" if is_video else "image_768res")]


class TextOptions(SourceOptions):
    max_length: int | None = Field(None, ge=1, le=8192)


class DenoiseOptions(SourceOptions, Guidance):
    cfg_renorm_type: Literal["global", "channel", "none"] = "global"
    num_timesteps: int = Field(ge=1, le=MAX_STEPS)

    @field_validator("cfg_renorm_type", mode="before")
    @classmethod
    def _any_spelling(cls, kind: Any) -> Any:
        return "none" if isinstance(kind, str) and kind.lower() in ("", "none", "null") else kind
