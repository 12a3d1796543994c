"""Whisper with its audio front end."""

import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration


class Listener(WhisperForConditionalGeneration):
    def log_mel(self, waveform):
        """From up to 30 seconds at 16 kHz to the encoder's input."""
        settings = self.front_end
        padded = torch.nn.functional.pad(waveform, (0, settings.n_samples - waveform.shape[1]))
        window = torch.hann_window(settings.n_fft)
        spectrum = torch.stft(padded, settings.n_fft, settings.hop_length, window=window, return_complex=True)
        power = torch.view_as_real(spectrum.mT[:, :-1]).square().sum(-1)
        levels = (power @ self.filters).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8).mT + 4) / 4


def listener(source="openai/whisper-tiny"):
    model = Listener.from_pretrained(source, dtype=torch.float32)
    model.front_end = WhisperFeatureExtractor.from_pretrained(source)
    model.register_buffer("filters", torch.tensor(model.front_end.mel_filters, dtype=torch.float32))
    return model
