const DRAG_THRESHOLD_PIXELS = 4;

const state = {
  image: null, // The Blob that is sent to the server.
  fileName: "",
  region: null, // The selection as a form field: ["box" or "polygon", coordinates].
  result: null, // The edited image, as a Blob.
};
// A response is discarded if another image was opened, or another edit requested, since its request.
let latestImageId = 0;
let latestEditId = 0;

function getElement(id) {
  return document.getElementById(id);
}

function showStatus(message, isError = false) {
  getElement("status").textContent = message;
  getElement("status").classList.toggle("failed", isError);
}

function showError(message) {
  showStatus(message, true);
}

/** POST `body` to `path`, or GET if there is none. Return the JSON response, or throw an Error. */
async function fetchJson(path, body) {
  const headers = { Accept: "application/json" };
  const token = getElement("token").value;
  if (token) headers.Authorization = `Bearer ${token.trim()}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, body, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  getElement("signin").hidden = response.status !== 401;
  if (response.status === 401) throw new Error("Enter this server's token.");
  const json = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(json.detail ?? `The server returned HTTP ${response.status}.`);
  return json;
}

/** Display `blob` in `imageElement`. The promise rejects if the browser cannot decode it. */
function loadImage(imageElement, blob) {
  URL.revokeObjectURL(imageElement.src);
  imageElement.src = URL.createObjectURL(blob);
  return imageElement.decode();
}

function decodeBase64Png(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Blob([bytes], { type: "image/png" });
}

/** Show the controls for the edited image `blob`, or hide them if it is null. */
function setResult(blob) {
  state.result = blob;
  for (const id of ["after", "comparing", "continue"]) getElement(id).hidden = !blob;
  getElement("stage").classList.toggle("edited", Boolean(blob));
  getElement("compare").value = 0;
  updateComparison();
}

/** Clip the edited image at the slider's position, to reveal the original on the left. */
function updateComparison() {
  const percent = getElement("compare").value;
  getElement("after").style.clipPath = `inset(0 0 0 ${percent}%)`;
  getElement("divider").style.left = `${percent}%`;
  getElement("divider").hidden = percent === "0";
}

/** Return the Blob to send. Browsers differ on WebP's EXIF rotation, so send its displayed pixels. */
function prepareUpload(blob) {
  if (blob.type !== "image/webp") return blob;
  const imageElement = getElement("before");
  const canvas = new OffscreenCanvas(imageElement.naturalWidth, imageElement.naturalHeight);
  canvas.getContext("2d").drawImage(imageElement, 0, 0);
  return canvas.convertToBlob();
}

/** Make `blob` the image to edit. `isEdited` says that it is the result of an earlier edit. */
async function openImage(blob, fileName, isEdited = false) {
  const imageId = ++latestImageId;
  latestEditId++;
  setResult(null);
  selectRegion(null);
  getElement("box").value = "";
  getElement("words").replaceChildren();
  getElement("outlines").replaceChildren();

  const imageElement = getElement("before");
  const isDecoded = await loadImage(imageElement, blob).then(() => true, () => false);
  const upload = isDecoded ? await prepareUpload(blob) : null;
  if (imageId !== latestImageId) return;
  state.image = upload;
  state.fileName = fileName;
  getElement("download").hidden = !isEdited;
  getElement("download").href = imageElement.src;
  getElement("drop").hidden = isDecoded;
  getElement("stage").hidden = !isDecoded;
  getElement("fields").disabled = !isDecoded;
  if (!isDecoded) {
    showError(`${fileName} is not an image that this browser can show.`);
    return;
  }
  const { naturalWidth: width, naturalHeight: height } = imageElement;
  getElement("marks").setAttribute("viewBox", `0 0 ${width} ${height}`);
  document.body.style.setProperty("--aspect", width / height);
  await detectWords(imageId);
}

function openFirstFile([file]) {
  if (file) openImage(file, file.name);
}

async function detectWords(imageId) {
  const form = new FormData();
  form.set("image", state.image, state.fileName);
  showStatus("Looking for words…");
  try {
    const { words } = await fetchJson("v1/words", form);
    if (imageId !== latestImageId) return;
    words.forEach(addWord);
    if (state.region) return;
    showStatus(words.length ? `Words found: ${words.length}.` : "No words found. Drag a box.");
  } catch (error) {
    if (imageId === latestImageId) showError(error.message);
  }
}

/** Add an outline and a button for a detected word. A click on either selects the word. */
function addWord({ text, polygon }) {
  const outline = document.createElementNS(getElement("marks").namespaceURI, "polygon");
  outline.setAttribute("points", polygon.join(" "));
  const addHighlight = () => outline.classList.add("highlighted");
  const removeHighlight = () => outline.classList.remove("highlighted");

  const button = document.createElement("button");
  button.type = "button";
  button.textContent = text;
  button.ariaPressed = "false";
  button.onfocus = addHighlight;
  button.onpointerenter = addHighlight;
  button.onblur = removeHighlight;
  button.onpointerleave = removeHighlight;
  button.onclick = () => {
    selectRegion(["polygon", polygon.join()], polygon);
    button.ariaPressed = "true";
    getElement("box").value = "";
    getElement("text").value = text;
    getElement("text").select();
    getElement("text").focus();
  };

  outline.wordButton = button;
  getElement("outlines").append(outline);
  getElement("words").append(button);
}

/** Set `state.region`, and outline it through `corners`, which are in image pixels. */
function selectRegion(region, corners = []) {
  state.region = region;
  getElement("chosen").setAttribute("points", corners.join(" "));
  for (const button of getElement("words").children) button.ariaPressed = "false";
}

/** Select the region in the box field. The server validates its text. */
function selectBox() {
  const boxText = getElement("box").value.trim();
  const numbers = boxText.match(/-?[\d.]+/g) ?? [];
  const [x0, y0, x1, y1] = numbers.map(Number);
  const corners = [[x0, y0], [x1, y0], [x1, y1], [x0, y1]];
  const isComplete = corners.flat().every(Number.isFinite);
  const region = boxText ? ["box", boxText] : null;
  selectRegion(region, isComplete ? corners : []);
}

/** Return a pointer event's position as [x, y] in image pixels, clamped to the image. */
function getImageCoordinates({ clientX, clientY }) {
  const imageElement = getElement("before");
  const { left, top, width, height } = imageElement.getBoundingClientRect();
  const toPixels = (fraction, size) => Math.round(Math.min(Math.max(fraction, 0), 1) * size);
  return [
    toPixels((clientX - left) / width, imageElement.naturalWidth),
    toPixels((clientY - top) / height, imageElement.naturalHeight),
  ];
}

/** Track the primary button: a drag selects a box, and a click selects the word under it. */
function handlePointerDown(downEvent) {
  if (downEvent.button !== 0) return;
  downEvent.preventDefault();
  const stage = getElement("stage");
  const [x0, y0] = getImageCoordinates(downEvent);
  let isDrag = false;
  stage.setPointerCapture(downEvent.pointerId);
  stage.onpointermove = (moveEvent) => {
    const deltaX = moveEvent.clientX - downEvent.clientX;
    const deltaY = moveEvent.clientY - downEvent.clientY;
    if (Math.hypot(deltaX, deltaY) > DRAG_THRESHOLD_PIXELS) isDrag = true;
    if (!isDrag) return;
    const [x1, y1] = getImageCoordinates(moveEvent);
    const box = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
    getElement("box").value = box.join(", ");
    selectBox();
  };
  stage.onlostpointercapture = () => {
    stage.onpointermove = null;
    if (isDrag) getElement("text").focus();
    else downEvent.target.wordButton?.click();
  };
}

async function submitEdit(event) {
  event.preventDefault();
  if (!state.region) {
    showError("First click a word, or enter a box.");
    return;
  }
  const editId = ++latestEditId;
  const form = new FormData(getElement("edit"));
  form.set("image", state.image, state.fileName);
  form.set(...state.region);
  form.set("text", getElement("text").value);
  form.set("read", "true");
  showStatus("Editing…");
  try {
    const { image, model, edits } = await fetchJson("v1/edit", form);
    const recognizedText = edits[0].read;
    if (editId !== latestEditId) return;
    const blob = decodeBase64Png(image);
    await loadImage(getElement("after"), blob);
    if (editId !== latestEditId) return;
    setResult(blob);
    const fileStem = state.fileName.replace(/(-edited)?\.[^.]*$/, "");
    const link = getElement("download");
    link.hidden = false;
    link.href = getElement("after").src;
    link.download = `${fileStem}-edited.png`;
    getElement("model").textContent = model;
    showStatus(recognizedText ? `Done. The recogniser reads “${recognizedText}”.` : "Done.");
  } catch (error) {
    if (editId === latestEditId) showError(error.message);
  }
}

/** Show the server's model, and retry word detection, which may have failed without a token. */
async function connectToServer() {
  try {
    const model = await fetchJson("v1/model");
    getElement("model").textContent = model.name;
    showStatus("");
    if (state.image && !getElement("words").children.length) await detectWords(latestImageId);
  } catch (error) {
    showError(error.message);
  }
}

getElement("stage").onpointerdown = handlePointerDown;
getElement("edit").onsubmit = submitEdit;
getElement("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    getElement("edit").requestSubmit();
  }
};
getElement("file").onchange = () => openFirstFile(getElement("file").files);
document.onpaste = (event) => openFirstFile(event.clipboardData.files);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  openFirstFile(event.dataTransfer.files);
};
getElement("box").oninput = selectBox;
getElement("compare").oninput = updateComparison;
getElement("continue").onclick = () => {
  getElement("file").focus();
  openImage(state.result, getElement("download").download, true);
};
getElement("signin").onsubmit = (event) => {
  event.preventDefault();
  connectToServer();
};
connectToServer();
