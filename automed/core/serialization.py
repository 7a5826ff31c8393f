"""Parsing of stored, versioned JSON documents."""

import json

from pydantic import BaseModel

from automed.core.errors import InputError


def parse_document[Document: BaseModel](
    model_class: type[Document], content: bytes, location: str
) -> Document:
    """Parse the JSON `content` as `model_class`. `location` names the file in errors.

    The default of the model's `format_version` field, if any, is the newest readable version.
    """
    try:
        fields = json.loads(content)
        if "format_version" in model_class.model_fields:
            version = fields["format_version"]
            max_version = model_class.model_fields["format_version"].default
            if version > max_version:
                raise InputError(
                    f"{location} has format version {version}, and this automed reads up to "
                    f"{max_version}. Upgrade automed."
                )
        return model_class.model_validate(fields)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{location} is damaged, or automed did not write it. Restore it from a backup."
        ) from error
