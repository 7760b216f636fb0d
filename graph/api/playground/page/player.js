// Plays 16-bit mono samples as they come, and keeps them for a WAV file.

export const RATE = 24000;

export class Player {
  context = new AudioContext({ sampleRate: RATE });
  pieces = [];
  queued = []; // when each piece starts by the context's clock, where it lies in the clip, and its length
  length = 0;
  until = 0;

  add(bytes) {
    this.pieces.push(bytes);
  }

  play() {
    for (const bytes of this.pieces.slice(this.queued.length)) {
      const samples = Float32Array.from(new Int16Array(bytes.buffer), (sample) => sample / 32768);
      const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
      buffer.copyToChannel(samples, 0);
      const source = new AudioBufferSourceNode(this.context, { buffer });
      const now = this.context.currentTime;
      const start = this.until > now ? this.until : now + 0.08;
      source.connect(this.context.destination);
      source.start(start);
      this.queued.push({ start, offset: this.length, length: buffer.duration });
      [this.until, this.length] = [start + buffer.duration, this.length + buffer.duration];
    }
  }

  get playing() {
    return this.context.state === "running" && this.context.currentTime < this.until + 0.3;
  }

  // The place in the clip that is being heard, in seconds. It stands still while the stream is behind.
  get time() {
    const now = this.context.currentTime - (this.context.outputLatency ?? 0);
    const piece = this.queued.findLast(({ start }) => start <= now);
    return piece ? piece.offset + Math.min(now - piece.start, piece.length) : -1;
  }

  wav() {
    const size = this.pieces.reduce((sum, piece) => sum + piece.length, 0);
    const format = Uint32Array.of(16, 0x10001, RATE, 2 * RATE, 0x100002); // PCM, 1 channel; 2 bytes and 16 bits a sample
    return new Blob(["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", format, "data", Uint32Array.of(size), ...this.pieces], { type: "audio/wav" });
  }
}
