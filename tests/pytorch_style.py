"""A training script as PyTorch users write it. `torch` is whichever library is passed in."""


def make_network(torch):
    nn, F = torch.nn, torch.nn.functional

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(1, 4, kernel_size=3, padding=1)
            self.head = nn.Sequential(nn.Linear(4 * 14 * 14, 32), nn.ReLU(inplace=True), nn.Linear(32, 10))

        def forward(self, x):
            x = F.max_pool2d(F.relu(self.conv(x)), 2)
            return self.head(x.view(x.size(0), -1))

    return Network()


def train_and_test(torch, model, dataset, epochs, **loading):
    device = torch.device("cpu")
    model = model.to(device)
    loader = torch.utils.data.DataLoader(dataset, batch_size=48, **loading)
    criterion = torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    losses = []
    for _ in range(epochs):
        model.train()
        running = 0.0
        for X, y in loader:
            X, y = X.to(device), y.to(device)
            optimizer.zero_grad()
            loss = criterion(model(X), y)
            loss.backward()
            optimizer.step()
            running += loss.item() * y.size(0)
        losses.append(running / len(loader.dataset))

    model.eval()
    correct = 0
    with torch.no_grad():
        for X, y in loader:
            outputs = model(X.to(device))
            _, predicted = torch.max(outputs.data, 1)
            assert predicted.eq(outputs.argmax(dim=1, keepdim=True).view_as(predicted)).all()
            correct += (predicted == y).type(torch.float).sum().item()
    return losses, correct / len(loader.dataset)
