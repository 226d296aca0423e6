"""The Hub's license ids (https://huggingface.co/docs/hub/repositories-licenses) and their URLs."""

import re

_SPDX_IDS = """
    AFL-3.0 AGPL-3.0 Apache-2.0 Artistic-2.0 BSD-2-Clause BSD-3-Clause BSD-3-Clause-Clear BSL-1.0
    CDLA-Permissive-1.0 CDLA-Permissive-2.0 CDLA-Sharing-1.0 ECL-2.0 EPL-1.0 EPL-2.0 etalab-2.0 EUPL-1.1
    EUPL-1.2 GPL-2.0 GPL-3.0 ISC LGPL-2.1 LGPL-3.0 LPPL-1.3c MIT MPL-2.0 MS-PL NCSA OFL-1.1 OpenMDW-1.0
    OSL-3.0 PostgreSQL Unlicense WTFPL Zlib
"""
_CREATIVE_COMMONS_IDS = """
    cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0
    cc-by-nd-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0
"""
_IDS_WITHOUT_URL = """
    apple-amlr apple-ascl bigcode-openrail-m bigscience-bloom-rail-1.0 bigscience-openrail-m bsd c-uda cc
    creativeml-openrail-m deepfloyd-if-license fair-noncommercial-research-license gemma gfdl gpl
    grok2-community h-research intel-research lgpl lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4
    odbl odc-by openmdw-1.1 openrail openrail++ other pddl unknown
"""

LICENSE_URLS: dict[str, str | None] = {
    **{name.lower(): f"https://spdx.org/licenses/{name}.html" for name in _SPDX_IDS.split()},
    **{
        name: re.sub(r"cc-(.+)-(.+)", r"https://creativecommons.org/licenses/\1/\2/", name)
        for name in _CREATIVE_COMMONS_IDS.split()
    },
    "cc0-1.0": "https://creativecommons.org/publicdomain/zero/1.0/",
    **dict.fromkeys(_IDS_WITHOUT_URL.split()),
}


def normalize_license_id(license_name: str) -> str:
    """Convert a license name to the format of a Hub id: `CC BY 4.0` becomes `cc-by-4.0`."""
    return "-".join(license_name.lower().split())
