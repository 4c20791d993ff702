"""Token mixers: MLA, grouped-query attention and KDA."""
