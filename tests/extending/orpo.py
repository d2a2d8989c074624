"""An objective that the product lacks: the chosen answer's loss, plus a penalty on the odds of the rejected one."""

from lowmem_ui.objectives.objective import Metric, Objective


class Orpo(Objective):
    name, description = "orpo", "learns chosen answers and avoids rejected ones"
    takes_pairs = True
    metrics = (Metric("log_odds", "Log odds"),)

    def sums(self, scores, recipe):
        mean = scores.losses / scores.num_learned
        odds = -mean - (-(-mean).expm1()).log()
        ratio = odds[0::2] - odds[1::2]
        return {"loss": (mean[0::2] - 0.1 * ratio.sigmoid().log()).sum(), "log_odds": ratio.sum()}
