// Saving a State's tensor, in the formats that can hold it.

import { download, statePath } from "../api.js";
import { note, select } from "../components.js";
import { openDialog } from "../dialog.js";

const FORMATS = {
  sigcap:
    "The tensor bit for bit, with its name and lineage. It ingests elsewhere under the same id.",
  npy: "A NumPy array of rows by width. BF16 becomes F32.",
  pt: "A torch tensor of rows by width.",
  gguf: "A control vector for llama.cpp, in F32.",
  "vllm-lens": "A steering vector for vllm-lens, as JSON, in F32.",
  parquet: "A Parquet table, with a line for each row and its provenance.",
  arrow: "An Arrow table, with a line for each row and its provenance.",
};

/** A steering vector is one row, added to a block's output. llama.cpp cannot steer block 0. */
const FIRST_STEERED_BLOCK = { gguf: 1, "vllm-lens": 0 };

const LONGEST_FILE_NAME = 60; // Characters of four bytes each still fit in a file system's 255.

const holds = (format, { rows, site, layer }) =>
  !(format in FIRST_STEERED_BLOCK) ||
  (rows === 1 && site === "residual" && layer >= FIRST_STEERED_BLOCK[format]);

const fileName = ({ name, id }) =>
  [...(name ?? id)]
    .slice(0, LONGEST_FILE_NAME)
    .join("")
    .replaceAll(/[\p{C}<>:"/\\|?*]/gu, "_");

export function offerDownload(state) {
  const formats = Object.keys(FORMATS).filter((format) => holds(format, state));
  const description = note(FORMATS.sigcap);
  description.ariaLive = "polite";
  const describe = (format) => description.replaceChildren(FORMATS[format]);
  const fields = [select("Format", formats, "sigcap", describe), description];
  openDialog("Download this State", fields, "Download", ({ format }) =>
    download(statePath(state.id, "tensor"), { format }, fileName(state)),
  );
}
