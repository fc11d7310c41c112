"""Training an i-vector extractor with Kaldi's programs."""


def train_with_kaldi(kaldi, data, folder, num_gaussians, ivector_dim, num_rounds):
    """Train an extractor on a data directory, with the steps of Kaldi's recipes."""
    context = "--left-context=3 --right-context=3"
    (folder / "splice_opts").write_text(f"{context}\n")
    (folder / "online_cmvn.conf").write_text("# The defaults.\n")
    features = f"'ark:{data}/feats.ark'"
    expectation_maximization = """
        ivector-extractor-acc-stats final.ie ark:plain ark,s,cs:post accs
        ivector-extractor-est --num-threads=1 final.ie accs final.ie
    """
    script = f"""
        compute-cmvn-stats --binary=false {features} global_cmvn.stats
        apply-cmvn-online global_cmvn.stats {features} ark:- |
            splice-feats {context} ark:- ark:spliced
        est-pca --dim=40 --normalize-mean --normalize-variance ark:spliced final.mat
        transform-feats final.mat ark:spliced ark:normalized
        splice-feats {context} {features} ark:- | transform-feats final.mat ark:- ark:plain
        gmm-global-init-from-feats --num-threads=1 --num-gauss={num_gaussians} \
            --num-iters={2 * num_rounds} ark:normalized final.dubm
        gmm-global-get-post --n=5 --min-post=0.025 final.dubm ark:normalized ark:- |
            scale-post ark:- 0.1 ark:post
        ivector-extractor-init --ivector-dim={ivector_dim} --use-weights=false \
            'gmm-global-to-fgmm final.dubm - |' final.ie
        {expectation_maximization * num_rounds}
        rm spliced normalized plain post accs
    """
    kaldi("bash", "-ec", script, cwd=folder)
    return folder
