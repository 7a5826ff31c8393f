"""The cached plots of an inspection page. Reading them does not import Matplotlib."""

from pydantic import BaseModel


class InspectionFigures(BaseModel):
    """The plots, each an SVG document, and the statistics that accompany them."""

    distributions: list[str]  # for each channel
    scatters: list[str]  # for each pair of channels
    correlation: list[list[float | None]]  # Pearson's r between the channel means
    selection_size: int | None  # the k of instance selection
    maps: dict[str, str]  # the 2D embeddings, by caption
