"""Opening an output's search index. Faiss is imported only if there is one."""

from typing import TYPE_CHECKING

from pipeline.config.settings import Job
from pipeline.data.catalog.catalog import Catalog
from pipeline.errors import InputError
from pipeline.models.model import Model
from pipeline.models.stored import StoredModel
from pipeline.storage import files
from pipeline.storage.artifact import MANIFEST_NAME

if TYPE_CHECKING:
    from pipeline.features.search.index import SearchIndex


def open_index(job: Job, catalog: Catalog, stored: StoredModel, model: Model) -> SearchIndex | None:
    """Return the output's search index, or None unless it was built for this model and this catalog."""
    output = stored.output
    current = files.read_json(output.get_path("index", "current.json"))
    if not current or current["weights"] != stored.description["weights"]:
        return None
    if current["catalog"] != files.compute_checksum(output.get_path("catalog", MANIFEST_NAME)):
        return None
    if catalog.totals.text_digest != Catalog.load(output, job).totals.text_digest:
        return None
    from pipeline.features.search.index import SearchIndex

    try:
        return SearchIndex(output.location, current, model)
    except OSError, RuntimeError, ValueError:
        raise InputError(f"The index in {output.location} is damaged. Run the job again, or use --exact.") from None
