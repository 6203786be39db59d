import torch

from habana_frameworks import note


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
    ):
        if q.shape[2] > 1:
            note("FusedSDPA", is_causal=is_causal, softmax_mode=softmax_mode, recompute_mode=recompute_mode)
        if is_causal:
            at = torch.arange(q.shape[2])
            first = 0 if valid_seq_len is None else (len(at) - valid_seq_len)[:, None, None, None]
            assert seq_padding_type == "left"
            attn_mask = ((at <= at[:, None]) & (at >= first)) | (at == at[:, None])
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, scale=scale, enable_gqa=True)
