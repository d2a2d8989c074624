// Asks the app for news every second, to poll, to notice a restart, and to tell the user when a run ends.
// It uses a route of our own, since Gradio applies no updates while the browser's tab is hidden.
(link) => {
    const LONG_RUN_MS = 60_000;
    const plainTitle = document.title;
    const liveSince = new Map();
    let unseenEnding = "";

    const announce = (runs) => {
        const isLooking = !document.hidden && document.hasFocus();
        for (const run of runs) {
            const since = liveSince.get(run.folder);
            if (run.is_live) liveSince.set(run.folder, since ?? Date.now());
            else liveSince.delete(run.folder);
            if (!since || !run.ending) continue;
            unseenEnding = run.title;
            if (window.Notification?.permission === "granted" && (!isLooking || Date.now() - since > LONG_RUN_MS)) {
                new Notification(run.title, { body: run.ending, tag: run.folder }).onclick = () => window.focus();
            }
        }
        if (isLooking) unseenEnding = "";
        document.title = [runs.find((run) => run.is_live)?.title ?? unseenEnding, plainTitle].filter(Boolean).join(" · ");
    };

    const beat = async () => {
        const answer = await fetch(`${link}/pulse`, { cache: "no-store" }).catch(() => null);
        const page = document.getElementById("lowmem");
        const isOnScreen = Boolean(page?.offsetParent); // A host may be showing another of its tabs.
        // Only the app that served this page knows its link. One reload for each link, so that it cannot loop.
        if (answer?.status === 404 && isOnScreen && history.state?.lowmemLeft !== link) {
            history.replaceState({ ...history.state, lowmemLeft: link }, "");
            return location.reload();
        }
        const isAway = !answer || answer.status > 500; // A proxy answers 502 and the like for an app that is gone.
        page?.classList.toggle("lowmem-away", isAway);
        // A redraw must not move a slider under the user's hand.
        if (!isAway && isOnScreen && !document.hidden && !page.dataset.isSliding) window.lowmemPoll();
        if (answer?.ok) announce(await answer.json());
    };
    const keepBeating = () => beat().finally(() => setTimeout(keepBeating, 1000));

    window.lowmemPoll = () => document.getElementById("lowmem-poll")?.click();
    document.addEventListener("visibilitychange", beat);
    // A browser asks for this permission only in answer to a click.
    document.addEventListener("click", (event) => {
        if (event.target.closest?.("#lowmem .lowmem-starts") && window.Notification?.permission === "default") {
            Notification.requestPermission();
        }
    });
    keepBeating();
}
