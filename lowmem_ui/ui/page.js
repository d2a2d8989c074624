() => {
    if (window.lowmemPoll) return;
    let wasAway = false;
    const poll = async () => {
        const page = document.getElementById("lowmem");
        if (document.hidden || !page?.offsetParent) return;
        const answers = await fetch("robots.txt", { cache: "no-store" }).then(() => true, () => false);
        page.classList.toggle("lowmem-away", !answers);
        // A restarted app has forgotten this page, and a fresh one finds everything again.
        if (answers && wasAway) location.reload();
        else if (answers) document.getElementById("lowmem-poll")?.click();
        wasAway = !answers;
    };
    window.lowmemPoll = setInterval(poll, 1000);
    setTimeout(poll, 100);
}
